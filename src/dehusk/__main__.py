from dehusk.cli.main import main

main()
