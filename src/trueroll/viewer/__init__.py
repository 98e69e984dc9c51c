"""The viewer: one web page, which `trueroll view` writes with its rollouts inside and a server keeps live."""
