from duplex_mcp.cli import main

if __name__ == "__main__":
    main(prog_name="duplex-mcp")
