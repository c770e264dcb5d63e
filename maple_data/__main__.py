from maple_data.cli import app

app(prog_name="maple-data")
