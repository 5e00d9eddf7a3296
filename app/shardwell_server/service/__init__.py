"""The service layer: what every request goes through, whichever transport it came by."""
