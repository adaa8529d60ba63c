from ibstack.cli.main import main

main()
