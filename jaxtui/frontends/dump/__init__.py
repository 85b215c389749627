"""The front end for when nobody is there (`dumper`), and the reports of `jaxtui show`."""
