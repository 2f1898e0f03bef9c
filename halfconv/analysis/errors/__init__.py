"""What rounding would cost each stored result, where ranges are declared."""
