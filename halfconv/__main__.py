import sys

from halfconv.cli.main import main

sys.exit(main())
