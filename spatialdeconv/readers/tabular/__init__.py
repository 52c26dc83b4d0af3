"""Tables in delimited text, Parquet and Excel workbooks."""
