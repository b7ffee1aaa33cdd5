from texpr.cli import main

main()
