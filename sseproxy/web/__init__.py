"""The WSGI side. This package alone imports Werkzeug."""
