import sys

from amp_regress._command import main

sys.exit(main())
