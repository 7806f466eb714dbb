# What data2vec 2.0's GLUE recipes share. Each adds its classes, files and length.
_base_ = ['models/data2vec2_text_base.py', 'datasets/glue.py', 'schedules/glue.py', 'default_runtime.py']

model = dict(type='Data2VecTextClassifier')
checkpoint_config = dict(best_metric='accuracy', best_mode='max')
