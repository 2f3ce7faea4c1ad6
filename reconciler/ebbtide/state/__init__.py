"""The indexed picture of the cluster, with what running commands have claimed."""
