"""The `layout` stage, in which PP-DocLayoutV3 finds the regions of a page and their reading order."""
