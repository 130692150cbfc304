"""A folder for each model family. They import the rest of megalm, which never imports them."""
