"""What a VM boots from: the kernel, the initramfs, the tools drive and the image."""
