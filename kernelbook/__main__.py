from kernelbook.cli import main

main()
