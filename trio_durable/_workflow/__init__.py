"""The trio side of workflow code: turns, nurseries, scopes, channels and guards."""
