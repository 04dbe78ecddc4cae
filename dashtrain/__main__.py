from dashtrain.cli import main

main(prog_name="dashtrain")
