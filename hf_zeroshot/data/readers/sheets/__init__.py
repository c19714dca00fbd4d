"""Tables of rows and cells, as spreadsheets hold and save them."""
