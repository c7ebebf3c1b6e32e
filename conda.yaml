name: hdlflow
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # The project itself is not installed: MLflow reuses this environment for every checkout.
  - pip:
      - boto3>=1.36
      - charset-normalizer>=3.4
      - click>=8.2
      - filelock>=3.16
      - jinja2>=3.1
      - joblib>=1.4
      - keras>=3.16,<4
      - matplotlib>=3.9
      - mlflow>=3.19,<4
      - numba>=0.61
      - numpy>=2.1
      - onnx>=1.18
      - onnxruntime>=1.22
      - openpyxl>=3.1
      - optuna>=5,<6
      - pandas>=3
      - platformdirs>=4
      - pooch>=1.8
      - py3langid>=0.4,<0.5
      - pyarrow>=18
      - requests>=2.32
      - scikit-learn>=1.6
      - scipy>=1.15
      - sqlalchemy>=2
      - tensorflow>=2.22,<3
      - tf2onnx>=1.17
      - tokenizers>=0.22
      - tqdm>=4.66
      - transformers>=5.27,<6
