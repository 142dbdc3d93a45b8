"""The readers behind TableData. Their errors name the line, the column and a remedy."""
