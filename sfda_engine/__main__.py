from sfda_engine.cli.main import main

main()
