"""The queries behind the API and the pages."""
