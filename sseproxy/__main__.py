from sseproxy.cli.main import main

main(prog_name="sseproxy")
