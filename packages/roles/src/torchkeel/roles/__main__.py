from torchkeel.roles._cli import main

main()
