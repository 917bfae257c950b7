from evodefense.cli.main import main

raise SystemExit(main())
