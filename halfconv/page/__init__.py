"""A conversion as one page of HTML, which needs no network and no script."""
