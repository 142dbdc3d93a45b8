"""What the Diagnostic base class does on a plugin's behalf. Nothing here is public."""
