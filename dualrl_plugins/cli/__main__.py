from dualrl_plugins.cli import main

main()
