"""Tensor shapes of YOLOv5, YOLOv8 and YOLO11, under Ultralytics' module names."""
