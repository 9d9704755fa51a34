"""A path or a URL in, whole files out: a local folder, or an object store behind a cache and retries.

Nothing here knows what the files hold. It imports only the shared errors and the file signatures of `rows`.
"""
