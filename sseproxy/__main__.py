from sseproxy.cli import main

main(prog_name="sseproxy")
