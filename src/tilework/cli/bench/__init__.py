"""`tilework bench`: times contenders in turn, each alone on the machine, and reports their ratios."""
