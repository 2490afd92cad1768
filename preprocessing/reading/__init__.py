"""From the files that people have to tables of strings, with the line that each row came from."""
