"""Sources that read files, with a folder for each family of formats.

`pieces` has the nodes that readers extend. They find and open their files through `storage`.
"""
