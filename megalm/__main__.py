from megalm.cli import main

main()
