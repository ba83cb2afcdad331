"""`Proxy(login=True)`: each user signs in to the upstream with their own account."""
