"""The paper's analyses, for a user's own runs, on one page (`report.write_report`)."""
