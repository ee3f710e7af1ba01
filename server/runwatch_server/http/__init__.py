"""What the roles' HTTP servers share: the app, request bodies, replies, errors and listening."""
