# The defaults: two minutes of search and eight of training, for a few CPU cores.
