from jaxtui.cli import main

main()
