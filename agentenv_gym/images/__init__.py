"""What a VM boots from: the kernel, the agent's tools, and Docker images turned into layers."""
