from fxmlir.tools.opt import main

main()
