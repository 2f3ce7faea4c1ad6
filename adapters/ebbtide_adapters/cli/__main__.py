import sys

from ebbtide_adapters.cli import main

sys.exit(main())
