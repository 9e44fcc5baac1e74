from slipway_operator.starter.main import main

main()
