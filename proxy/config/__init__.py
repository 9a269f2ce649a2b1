"""What configures a replica, and the part of it that holds for the whole fleet."""
