from pplreg.cli.main import main

raise SystemExit(main())
