from maple_train.cli import app

app(prog_name="maple-train")
