from kvpush_cli.main import app

app(prog_name="kvpush")
