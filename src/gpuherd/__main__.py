from gpuherd.cli.main import main

main()
