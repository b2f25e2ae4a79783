from farflung_services.cli.main import main

main()
