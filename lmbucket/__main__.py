from lmbucket.cli.main import main

raise SystemExit(main())
