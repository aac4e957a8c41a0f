"""Data: the named sets, folders of images, text, and the user's dicts and collate functions.

`loader.Loader` is what the job uses."""
