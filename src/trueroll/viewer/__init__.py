"""`trueroll view`: a rollout file as one self-contained web page."""
